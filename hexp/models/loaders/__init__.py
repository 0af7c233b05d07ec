"""The loaders behind `hexp.load`. Each pairs an encoding with a back end, and `dispatch` chooses among them."""
