"""The public functions. Each checks its arguments and hands on to the layers below."""
