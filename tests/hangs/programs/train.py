"""A training that deadlocks beside a DataLoader's workers, its pinning thread and the pool of torch.compile."""

import threading

import torch
from torch._inductor import async_compile, config

if __name__ == "__main__":
    config.compile_threads = 2
    async_compile.AsyncCompile.process_pool().submit(int).result()
    # Without a GPU, the pinning thread runs only if it is told that there is one.
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda index: None
    loader = torch.utils.data.DataLoader(
        ["text"] * 20, num_workers=1, pin_memory=True, multiprocessing_context="forkserver"
    )
    for _ in loader:
        print("ready", flush=True)
        threading.Event().wait()
