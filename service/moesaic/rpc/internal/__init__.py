"""The generated code of the protocol between routers and shards."""
