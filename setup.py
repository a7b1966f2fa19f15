"""Package torch_overrides, with the .pth file behind ``TORCH_OVERRIDES=1``."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

START_UP_FILE = "torch_overrides.pth"


class BuildWithStartUpFile(build_py):
    """Put the .pth file at the top of site-packages, which no setup() argument can."""

    def run(self) -> None:
        super().run()
        # An editable install ignores build_lib and packs install_lib instead.
        top = (
            self.get_finalized_command("install").install_lib
            if self.editable_mode
            else self.build_lib
        )
        self.copy_file(START_UP_FILE, str(Path(top, START_UP_FILE)))


setup(
    name="torch_overrides",
    description="Make the order in which an FSDP model is touched irrelevant to the result",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="BSD-3-Clause",
    packages=find_packages(include=["torch_overrides", "torch_overrides.*"]),
    py_modules=["_torch_overrides_startup", "_torch_overrides_switch"],
    package_data={"torch_overrides": ["py.typed"]},
    python_requires=">=3.9",
    install_requires=["torch>=2.2", "wrapt>=1.15"],
    extras_require={
        "test": ["pytest", "expecttest", "hypothesis", "numpy", "build", "setuptools>=70.1"],
        "test-libraries": ["accelerate", "lightning", "peft", "transformers"],
        "lint": ["import-linter", "mypy", "ruff"],
    },
    cmdclass={"build_py": BuildWithStartUpFile},
)
