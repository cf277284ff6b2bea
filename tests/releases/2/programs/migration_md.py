import torch
from runtime.migration import HostStore, KVLayout, MigratingCache

layout = KVLayout(layers=28, kv_heads=8, head_dim=128, dtype=torch.bfloat16, block_size=16)
store = HostStore(layout, tokens=4096)
with MigratingCache(store, 64, "cpu") as here, MigratingCache(store, 64, "cpu") as there:
    extent = store.reserve(100)
    here.write_back(extent, blocks=[5, 2, 9], length=40)
    copy = there.restore(extent, blocks=[0, 1, 2]).wait()
    print(copy.length, copy.bytes, copy.seconds)
    store.release(extent)
