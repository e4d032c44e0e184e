"""The rules and models in other libraries' terms."""
