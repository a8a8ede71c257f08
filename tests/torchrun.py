"""torchrun with two ranks, kept to the loopback interface. It takes torchrun's script, or -m and a module.

Left alone, torchrun's store listens on every interface, whatever --master-addr is. So the store is started here on a
socket of our own, and torchrun shares it.
"""

import os
import socket
import sys

if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ["RES_OPTIONS"] = "attempts:0"  # or glibc asks a name server about the address of each connection
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

    from torch.distributed import TCPStore, run

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, 1, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    addresses = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    run.main(["--nproc-per-node=2", *addresses, *sys.argv[1:]])
