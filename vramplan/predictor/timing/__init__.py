"""Predicting a step's time: its terms, scaled by the fit and the user's measurements."""
