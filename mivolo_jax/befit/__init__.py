"""Training BEFiT: stored embeddings, trait heads, and their assembly into one model.

A *trait* is one predicted property, such as age or weight. A *spectrum* is "visible" or "thermal".
BEFiT has one frozen encoder per spectrum, and one small head per trait and spectrum.
"""
