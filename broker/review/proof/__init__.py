"""What rules do to every possible call: `diff`, `guarantees`, and the `findings` of `policy check`.

1. calls.py makes a call out of variables, with what the gate ensures of them.
2. translation.py evaluates a rule on that call, and verdicts.py combines the rules as the engine does.
3. solver.py asks cvc5, in a process of its own, for values that meet a goal.
4. examples.py writes those values as a policy test, and has Cedar decide it.

"No such call" rests on steps 1 to 3, which may only err towards finding one. An example rests on Cedar alone.
"""
