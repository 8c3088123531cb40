"""`fit`, and what workers keep of a reference."""
