"""Delay equations, solved by the method of steps.

No step is longer than the shortest delay, so all delayed values are known when a step begins. The
delayed variable is the state y of a `DDE`, or the algebraic variable r of a `DDAE`. Before t[0] it
is given by the user's history. After t[0] it is stored as one polynomial for each step.
"""
