"""The result of a run, the saved model and the HTML report."""
