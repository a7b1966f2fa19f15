"""Import orders, apply and revert, the switch, and torches that do not fit."""

import functools
import inspect
import json
import sys

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils, _unshard_param_utils

import torch_overrides
from _torch_overrides_switch import read_switch
from harness.processes import run, run_code
from torch_overrides.patching.activation import ACTIVATION
from torch_overrides.patching.catalog import OVERRIDES

pytestmark = pytest.mark.standalone


@pytest.fixture(autouse=True)
def _leave_active():
    yield
    torch_overrides.revert()
    ACTIVATION.warned.clear()
    torch_overrides.apply(strict=True)


def states():
    return {name: found.state for name, found in torch_overrides.status().items()}


def snapshot():
    owners = [
        module for name, module in sys.modules.items() if name.startswith("torch.distributed.fsdp")
    ]
    owners += [value for module in owners for value in vars(module).values() if type(value) is type]
    return {
        (owner, name): value
        for owner in (*owners, torch.nn.Module)
        for name, value in vars(owner).items()
    }


def changed(before):
    after = snapshot()
    return [key for key in before if callable(before[key]) and after[key] is not before[key]]


def test_imported_before_torch():
    run_code("""
        import sys, torch_overrides
        assert "torch" not in sys.modules
        assert {each.state for each in torch_overrides.status().values()} == {"pending"}
        from torch.distributed.fsdp import _unshard_param_utils
        assert torch_overrides.status()["fsdp1_root"].active
        assert "torch_overrides" in _unshard_param_utils._lazy_init.__code__.co_filename
        assert not [name for name in sys.modules if "lightning" in name]
    """)


def test_imported_after_fsdp_and_after_a_from_import():
    run_code("""
        from torch.distributed.fsdp import *
        import torch_overrides
        assert torch_overrides.status()["fsdp1_root"].active
        if "register_fsdp_forward_method" in globals():
            assert "torch_overrides" in register_fsdp_forward_method.__code__.co_filename
    """)


@pytest.mark.slow
def test_dynamo_imported_before_fsdp_skips_our_wrappers_and_traces_state_dict():
    run_code("""
        import torch_overrides, torch._dynamo, torch.distributed as dist
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        layer, x = torch.nn.Linear(2, 2), torch.ones(2)
        torch_overrides.revert()
        explained = torch._dynamo.explain(lambda module: module.state_dict()["weight"] * 2)(layer)
        traces_state_dict = not explained.break_reasons and explained.graph_count == 1
        torch_overrides.apply()
        wrap = lambda module: FSDP(module, device_id=x.device, use_orig_params=True)
        model = wrap(torch.nn.Sequential(wrap(torch.nn.Linear(2, 2)), torch.nn.Linear(2, 2)))
        torch.compile(model, backend="eager")(x).sum().backward()
        weight_of = lambda module: module.state_dict()["weight"] * 2
        doubled = torch.compile(weight_of, backend="eager", fullgraph=traces_state_dict)(layer)
        assert torch.equal(doubled, layer.weight * 2)
        rules = getattr(torch._dynamo, "skipfiles", None) or torch._dynamo.trace_rules
        assert any(path.endswith("fsdp1/forward.py") for path in rules.SKIP_DIRS)
        assert not any("part_state" in path for path in rules.SKIP_DIRS)
    """)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["clip_grad_norm_", pytest.param("alias", marks=pytest.mark.needs("decorated_clipping"))],
)
def test_a_name_for_torchs_clipping_that_was_taken_before_the_import(name):
    run_code(f"""
        import sys, torch
        from torch.nn.utils import clip_grad_norm_ as {name}
        import torch_overrides, torch.distributed.fsdp
        files = []
        sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
        {name}([], 1)
        sys.setprofile(None)
        assert any("features/clipping" in each for each in files)
    """)


@pytest.mark.slow
def test_a_public_function_imported_first():
    run_code("""
        from torch_overrides import make_root, status
        assert "unsupported" not in {each.state for each in status().values()}
    """)


def test_revert_restores_the_very_same_objects_and_repeats_are_harmless():
    torch_overrides.revert()
    stock = snapshot()
    torch_overrides.apply()
    patched = snapshot()
    assert (_unshard_param_utils, "_lazy_init") in changed(stock)
    torch_overrides.apply()
    assert changed(patched) == []
    for _ in range(2):
        torch_overrides.revert()
        assert changed(stock) == []
        assert set(states().values()) == {"off"}
    with pytest.raises(
        RuntimeError, match=r"make_root needs the override fsdp1_root, which is off"
    ):
        torch_overrides.make_root(torch.nn.Linear(1, 1))


def test_signatures_and_docstrings_survive():
    torch_overrides.revert()
    stock = snapshot()
    torch_overrides.apply()
    for owner, name in changed(stock):
        ours, original = (
            getattr(owner, name),
            getattr(stock[owner, name], "__func__", stock[owner, name]),
        )
        assert inspect.signature(ours) == inspect.signature(original)
        assert (ours.__name__, ours.__doc__) == (original.__name__, original.__doc__)


def test_an_override_that_does_not_fit_stays_wholly_off():
    torch_overrides.revert()
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(_runtime_utils, "_pre_backward_hook", lambda other: None)
        forward, lazy_init = FSDP.forward, _runtime_utils._lazy_init
        with pytest.warns(
            UserWarning,
            match=r"fsdp1_entry \(.*_pre_backward_hook takes \(other\).*Use torch 2.2 to",
        ):
            torch_overrides.apply()
        assert (FSDP.forward, _runtime_utils._lazy_init) == (forward, lazy_init)
        assert (states()["fsdp1_root"], states()["fsdp1_part_state"]) == ("unsupported", "active")
        with pytest.raises(RuntimeError, match="fsdp1_entry"):
            torch_overrides.apply(strict=True)
        torch_overrides.revert()


def test_a_newer_torch_applies_and_warns_once():
    torch_overrides.revert()
    with pytest.MonkeyPatch.context() as patcher, pytest.warns(UserWarning) as caught:
        patcher.setattr(torch, "__version__", "2.99.0a0+git")
        torch_overrides.apply()
        torch_overrides.apply(strict=True)
    assert len(caught) == 1 and "not been tested on torch 2.99" in str(caught[0].message)
    assert states()["fsdp1_root"] == "active"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("torch.__version__ = '2.1.2'", "too old"),
        ("torch.distributed.is_available = lambda: False", "built without"),
    ],
    ids=["old", "no_distributed"],
)
def test_an_unusable_torch_warns_and_imports(change, reason):
    done = run_code(f"""
        import torch
        {change}
        import torch_overrides
        assert {{each.state for each in torch_overrides.status().values()}} == {{"unsupported"}}
        try:
            torch_overrides.apply(strict=True)
        except RuntimeError as error:
            print(error)
    """)
    assert reason in done.stderr and reason in done.stdout


def test_switch_values(monkeypatch):
    for values, meaning in (
        (("1", "TRUE", "On", " yes"), True),
        (("0", "False", "OFF", "no"), False),
        (("",), None),
    ):
        for value in values:
            monkeypatch.setenv("TORCH_OVERRIDES", value)
            assert read_switch() is meaning
    monkeypatch.setenv("TORCH_OVERRIDES", "maybe")
    with pytest.warns(UserWarning, match="'maybe' is not understood"):
        assert read_switch() is None


@pytest.mark.slow
def test_status_says_why_not():
    report = json.loads(
        run("-m", "torch_overrides", "status", "--json", TORCH_OVERRIDES="off").stdout
    )
    root = report["overrides"]["fsdp1_root"]
    assert report["overrides"].keys() == states().keys()
    assert not root["active"] and "TORCH_OVERRIDES" in root["reason"]


@pytest.mark.slow
def test_check_fails_while_a_fault_remains(monkeypatch, capsys):
    from torch_overrides import selfcheck

    stock = selfcheck._run_ranks(patched=False)
    monkeypatch.setattr(selfcheck, "_run_ranks", lambda *_: stock)
    assert selfcheck.check() == 1
    assert set(stock[0].values()) - {"ok"} and "faults remain" in capsys.readouterr().out


def apply_with(monkeypatch, **variables):
    torch_overrides.revert()
    for name, value in variables.items():
        monkeypatch.setenv(f"TORCH_OVERRIDES_{name}", value)
    torch_overrides.apply(strict=True)
    monkeypatch.undo()


def test_disabling_takes_along_what_needs_it(monkeypatch):
    apply_with(monkeypatch, DISABLE=" Generate,FSDP1_entry ,")
    found = torch_overrides.status()
    for name in ("generate", "fsdp1_entry", "fsdp1_root", "fsdp1_summon", "fsdp1_layer_summon"):
        assert found[name].state == "off" and "TORCH_OVERRIDES_DISABLE" in found[name].reason
    assert "needs fsdp1_entry" in found["fsdp1_root"].reason
    assert found["fsdp1_part_state"].active
    assert found["stale_weights"].active == found["fsdp2_entry"].active
    apply_with(monkeypatch, DISABLE="fsdp1_entry fsdp2_entry")
    found = torch_overrides.status()["lightning"]
    assert found.state == "off" and "TORCH_OVERRIDES_DISABLE" in found.reason


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"DISABLE": "generat"}, "'generat'.*fsdp1_root.*generate"),
        ({"DISABLE": "mistakes"}, "names no override with 'mistakes'"),
        ({"DISABLED": "generate"}, "TORCH_OVERRIDES_DISABLED is no setting.*_DISABLE,"),
        ({"timeout": "5"}, "TORCH_OVERRIDES_timeout is no setting.*_TIMEOUT"),
        *(({"TIMEOUT": value}, "not a positive number") for value in ("0", "-1", "soon", "nan")),
    ],
)
def test_an_unclear_setting_warns(monkeypatch, variables, message):
    with pytest.warns(UserWarning, match=message):
        apply_with(monkeypatch, **variables)
    assert states()["generate"] == "active"


@pytest.mark.filterwarnings("error")
def test_the_real_settings_do_not_warn(monkeypatch):
    apply_with(monkeypatch, CHECK_RANKS="1", DISABLE="generate", LIGHTNING="0", TIMEOUT="5")
    assert (states()["fsdp1_rank_check"], states()["generate"]) == ("active", "off")


@pytest.mark.slowest
@pytest.mark.libraries
@pytest.mark.parametrize(
    "order",
    [
        "torch_overrides lightning_fabric lightning pytorch_lightning",
        "pytorch_lightning torch_overrides lightning",
        "lightning pytorch_lightning torch_overrides",
    ],
)
def test_one_override_covers_lightnings_packages_in_any_order(order):
    run_code(f"""
        import importlib, sys

        def layers_of_ours():
            for packages, name in (
                (["lightning.fabric", "lightning_fabric"], "setup_module"),
                (["lightning.pytorch", "pytorch_lightning"], "_setup_model"),
            ):
                for package in filter(sys.modules.get, packages):
                    method, count = getattr(sys.modules[package].strategies.FSDPStrategy, name), 0
                    while method is not None:
                        count += "/torch_overrides/" in method.__code__.co_filename
                        method = getattr(method, "__wrapped__", None)
                    yield count

        for name in {order.split()}:
            importlib.import_module(name)
            assert set(layers_of_ours()) <= {{"torch_overrides" in sys.modules}}, name
        import torch_overrides
        found = torch_overrides.status()
        assert [name for name in found if "lightning" in name] == ["lightning"]
        assert found["lightning"].active and list(layers_of_ours()) == [1] * 4
        torch_overrides.revert()
        assert list(layers_of_ours()) == [0] * 4
    """)


def test_revert_leaves_a_later_librarys_wrapper_and_ours_goes_quiet():
    ours, calls = torch.nn.Module.state_dict, []

    @functools.wraps(ours)
    def theirs(*args, **kwargs):
        return ours(*args, **kwargs)

    stock = inspect.unwrap(ours)
    torch.nn.Module.state_dict = theirs
    try:
        torch_overrides.revert()
        assert torch.nn.Module.state_dict is theirs
        sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_filename))
        keys = list(torch.nn.Linear(1, 1).state_dict())
        sys.setprofile(None)
        assert keys == ["weight", "bias"] and not any("part_state" in each for each in calls)
    finally:
        torch.nn.Module.state_dict = stock


def test_the_catalog_lists_every_replaced_symbol():
    listed = {each.name: each.wraps.split() for each in OVERRIDES}
    for name, patcher in ACTIVATION.patchers.items():
        always = {symbol for symbol in listed[name] if not symbol.endswith("†")}
        assert always <= set(patcher.symbols) <= {each.rstrip("†") for each in listed[name]}, name


@pytest.mark.slow
def test_status_shows_each_symptom():
    table = run("-m", "torch_overrides", "status").stdout
    assert [each.name for each in OVERRIDES if each.symptom not in table] == []


@pytest.mark.slowest
def test_asking_for_a_gpu_where_there_is_none_fails_at_once():
    options = {"check": False, "CUDA_VISIBLE_DEVICES": ""}
    done = run("-m", "torch_overrides", "check", "--device", " CUDA", **options)
    assert done.returncode == 2 and "finds no GPU" in done.stderr
    done = run("-m", "pytest", "test/test_docs.py", TEST_DEVICE="cuda", **options)
    assert done.returncode == 2 and "finds no GPU" in done.stdout + done.stderr
