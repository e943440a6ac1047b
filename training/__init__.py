"""Distillation of drafts."""
