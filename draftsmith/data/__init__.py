"""Chats, to tokens and loss masks, to the schedule, to packs."""
