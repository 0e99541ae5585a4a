"""The lowering pass: spells each Tile IR statement as what one thread does."""
