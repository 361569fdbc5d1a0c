"""The scalar expression of one row: its normal form and its derivatives. It holds no data."""
