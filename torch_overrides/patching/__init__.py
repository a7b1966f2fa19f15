"""Replace torch's functions and put them back. Imports no torch."""
