from kitchen.testing import Accuracy, Channels, Input, Sample, Samples, Tokens
from kitchen_acme.capping import softcap

logits = Input((Tokens("tokens", 3), Channels("vocabulary", 1000)), spread=40)
small = Sample("small", softcap, {"x": logits}, varied=True)
gemma = Sample("gemma", softcap, {"x": Input((1, 256000), spread=10)}, required=True)
SOFTCAP = Samples([small, gemma], Accuracy(forward=4, backward=12))
