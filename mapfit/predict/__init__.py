"""The response's distribution at an estimate, on the fitted data or on new data."""
