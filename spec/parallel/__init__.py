"""One model over several processes: tensor ranks, and pages handed from one engine to another."""
