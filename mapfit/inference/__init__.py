"""Intervals, profiles, derived quantities, tests, prediction, resampling and coverage."""
