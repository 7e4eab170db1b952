"""The use cases. `HistoryFacade` composes them."""
