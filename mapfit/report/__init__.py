"""Text, HTML, plots and the DataTree. Nothing here computes a statistic."""
