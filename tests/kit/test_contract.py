from kcode_session_history.testing import StoreContract, file_store, memory_store


class TestMemoryStore(StoreContract):
    def new_store(self):
        return memory_store()


class TestFileStore(StoreContract):
    def new_store(self):
        return file_store()
