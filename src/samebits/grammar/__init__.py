"""Structured output: from a schema, regex or grammar to token masks, and from text to a value.

Only `constraint` is imported at start-up. The other modules bring llguidance and jsonschema along.
"""
