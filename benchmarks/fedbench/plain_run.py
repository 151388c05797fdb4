"""FedAvg as a loop in one process, with no framework."""

import time

import torch

from fedbench.training import Worker, cohorts, evaluate_and_save
from fedbench.workloads import Job


def main(job: Job) -> None:
    worker = Worker(job)
    local = [parameter.detach() for parameter in worker.net.parameters()]
    weights = [each.clone() for each in local]
    sums = [torch.empty_like(each) for each in local]
    round_ends = []
    for cohort in cohorts(job):
        for client in cohort:
            torch._foreach_copy_(local, weights)
            worker.train(client)
            if client == cohort[0]:
                torch._foreach_copy_(sums, local)
            else:
                torch._foreach_add_(sums, local)
        torch._foreach_div_(sums, len(cohort))
        weights, sums = sums, weights
        round_ends.append(time.time())
    torch._foreach_copy_(local, weights)
    evaluate_and_save(job, worker.net, round_ends)


if __name__ == "__main__":
    main(Job.from_arguments())
