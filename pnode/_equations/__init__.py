"""Equations, and the step extensions that express delays, costs, events and callbacks."""
