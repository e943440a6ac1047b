"""Measurements: a draft's acceptance, a quantised model's quality, a server under load, and the fleet it implies."""
