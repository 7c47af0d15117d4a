"""The inference server and its wire protocol. The client is `runtime.client`."""
