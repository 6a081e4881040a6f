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

// A hit is a picture until it is clicked. Its clip is cut only then.
document.addEventListener("click", (event) => {
  const video = event.target.closest(".hits :is(button, video:not([controls]))")?.closest("li").querySelector("video");
  if (!video) return;
  event.preventDefault();
  video.controls = true;
  video.play();
});
