"""`:open`, an OmniTube that starts as the zero-shot engine and learns to correct its answers.

`proposals.py` turns the engine's tracks into `Candidates`, `examples.py` pads those into the
network's inputs, and `decoding.py` adds the network's corrections to the engine's logits. With a
verifier, `verdicts.py` supplies the chance that the sentence is true, which is corrected too.
"""
