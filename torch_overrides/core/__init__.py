"""What a unit, a tree and a pass are. Knows neither FSDP API."""
