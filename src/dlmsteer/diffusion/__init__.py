"""The denoising loop, and the jobs, schedules and draws that it runs on."""
