// A click on an occurrence plays it, up to its end.
document.addEventListener("click", (event) => {
  const button = event.target.closest(".occurrences button");
  if (!button) return;
  const video = button.closest(".answer").querySelector("video");
  video.currentTime = button.dataset.start;
  video.ontimeupdate = () => {
    if (video.currentTime < button.dataset.end) return;
    video.ontimeupdate = null;
    video.pause();
  };
  video.play();
  video.scrollIntoView({ block: "nearest" });
});
