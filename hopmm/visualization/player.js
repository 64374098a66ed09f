// Plays one stretch of a video in a loop, or else its stills.

const STILL_MILLISECONDS = 500;
const LENGTH_SLACK = 1; // seconds

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function clock(seconds) {
  const whole = Math.floor(seconds), tenths = Math.floor((seconds - whole) * 10 + 1e-6);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const padded = number => String(number).padStart(2, '0');
  const head = hours ? `${hours}:${padded(minutes)}` : minutes;
  return `${head}:${padded(whole % 60)}${tenths ? `.${tenths}` : ''}`;
}

class Player {
  #video = null;
  #timer = null;

  constructor(stage, remark) {
    Object.assign(this, { stage, remark });
  }

  play(clip) {
    this.#stop();
    const images = clip.stills.map(([jpeg, title]) =>
      element('img', { src: `data:image/jpeg;base64,${jpeg}`, alt: title || 'The frame', title }));
    this.remark.textContent = clip.fault ?? '';
    this.stage.replaceChildren(...(clip.url ? images.slice(0, 1) : images));
    if (clip.url && !clip.fault) this.#load(clip);
    if (clip.url && images.length) {
      let turn = 0;
      const flip = () => this.stage.replaceChildren(images[++turn % images.length]);
      this.#timer = setInterval(flip, STILL_MILLISECONDS);
    }
  }

  #load(clip) {
    const video = this.#video = element('video', { muted: true, playsInline: true, src: clip.url });
    const giveUp = () => {
      const instead = clip.stills.length ? ', so these are stills from it' : '';
      this.play({ ...clip, fault: `The browser cannot play this video${instead}.` });
    };
    const rewind = () => {
      video.currentTime = clip.start;
      video.play().catch(() => {}); // the next window may replace it first
    };
    const end = Math.max(clip.end - 0.04, (clip.start + clip.end) / 2); // before the next frame
    const keepWithinClip = () => {
      if (video !== this.#video) return;
      if (!video.seeking && (video.ended || video.currentTime >= end)) rewind();
      requestAnimationFrame(keepWithinClip);
    };
    video.onerror = giveUp;
    video.onloadedmetadata = () => {
      // With another length, the browser's clock is not that of the labels.
      const isOffTime = Math.abs(video.duration - (clip.length ?? video.duration)) > LENGTH_SLACK;
      if (!video.videoWidth || isOffTime) return giveUp();
      rewind();
      keepWithinClip();
    };
    video.onplaying = video.onseeked = () => {
      if (video.seeking || video.isConnected) return;
      clearInterval(this.#timer);
      this.stage.replaceChildren(video);
    };
  }

  #stop() {
    clearInterval(this.#timer);
    if (!this.#video) return;
    const video = this.#video;
    this.#video = video.onerror = video.onloadedmetadata = video.onplaying = video.onseeked = null;
    video.removeAttribute('src');
    video.load(); // frees its decoder
  }
}
