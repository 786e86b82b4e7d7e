"""One page about one text: `measurements` are drawn as `figures` and laid out by `page`."""
