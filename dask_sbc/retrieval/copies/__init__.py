"""Finding copies: footage that is its source again under one box, one speed and one shift in time."""
