from functools import partial

from hookbus.testing import AdapterSuite
from support import rigs


class TestFastai(AdapterSuite):
    rig = staticmethod(rigs.fastai_rig)


class TestLightning(AdapterSuite):
    rig = staticmethod(rigs.lightning_rig)


class TestPytorchLightning(AdapterSuite):
    rig = staticmethod(partial(rigs.lightning_rig, namespace="pytorch_lightning"))


class TestIgnite(AdapterSuite):
    rig = staticmethod(rigs.ignite_rig)


class TestTorch(AdapterSuite):
    rig = staticmethod(rigs.torch_rig)


class TestTransformers(AdapterSuite):
    rig = staticmethod(rigs.transformers_rig)
