"""The public sets that the figures are measured on: source, credit, loader and protocol. No data lives here."""
