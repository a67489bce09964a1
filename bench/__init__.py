"""Three commands at the top, and a folder for each job.

compare.py      the trainers' speed beside that of baselines           speed/        a job a file, and the timing
gpu_memory.py   an estimate of a command's memory, with no GPU         memory/       the method, and its checks
gpu_report.py   both of those and the CUDA tests, on a real GPU        experiments/  what the manual's tables come from
"""
