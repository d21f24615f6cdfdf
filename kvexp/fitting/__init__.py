"""Trains the learned presses: texts become examples, a trainer learns from those, and a job sees it through."""
