"""verl's SFT trainers. They train with the actor's engines, so a job is judged as an actor's."""
