"""Run a program on stock torch and with the overrides, and compare all that it can observe.

Each side is an interpreter of its own, since ``revert()`` is our code too and so cannot vouch
for stock. Nothing in this folder may import the harness, which imports the package.
"""
