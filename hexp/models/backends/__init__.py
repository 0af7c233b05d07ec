"""Back ends, which run rows through a model: a function or a torch module."""
