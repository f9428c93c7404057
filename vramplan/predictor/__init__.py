"""Predicting a job's memory: named terms by stage, fitted coefficients, and their uncertainty."""

from vramplan.predictor.predictor import Predictor

__all__ = ["Predictor"]
