"""What users see, written once against the ``Unit`` interface."""
