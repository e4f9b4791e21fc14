import gc
import os
import tempfile

# Tests neither read nor fill the user's cache. Subprocesses inherit this folder.
_cache = tempfile.TemporaryDirectory(prefix="opweave-tests-")
os.environ["OPWEAVE_CACHE_DIR"] = _cache.name
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(_cache.name, "torch")
os.environ["OPWEAVE_CHECK_IR"] = "1"  # The checkers run after every pass.


def pytest_configure(config):
    import claims

    config.pluginmanager.register(claims.Claims())


def pytest_collection_finish():
    gc.freeze()  # Collections need not walk PyTorch's objects.
