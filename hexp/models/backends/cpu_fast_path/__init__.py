"""Forward passes that are faster on a CPU than the modules' own. ``docs/fast-path.md`` describes them."""
