"""The denoising loops, and the jobs, schedules and draws that they run on."""
