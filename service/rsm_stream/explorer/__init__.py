"""The explorer: bounded views of a live graph, trials of models on copies of it, and the page that shows both."""
