"""The HTML pages and plots of one evaluation, and of a comparison of several."""
