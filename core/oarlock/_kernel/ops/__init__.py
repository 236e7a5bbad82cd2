"""The built-in ops. Each stands beside its shape rule, its gradient rule and the function that users call."""
