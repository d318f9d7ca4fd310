"""The work of `headrace init`: from bare topics to a config that reads them."""
