# Each chat is its messages in turn, the user's first.
measured:
  - - Why does bread go stale faster in the fridge?
    - Staling is mostly not drying out. The starch in baked bread slowly forms crystals again, which makes the crumb firm, and this happens fastest just above freezing. Keep bread at room temperature for a few days, or freeze it in slices and toast them as you need them.
    - Can I rescue a loaf that is already hard?
    - Usually, yes. Run the crust briefly under the tap, then bake the loaf for about ten minutes at 180 °C. The heat melts the crystals and the water turns to steam. Eat it the same day, because it will harden again quickly.
    - Thanks! Give me one idea for the leftovers.
    - Tear them into pieces, toss them with olive oil, garlic and salt, and roast them until golden. They make good croutons for soup or salad, and keep for a week in a jar.
  - - A shop sells notebooks for $3 each and pens for $2 each. Lena buys 4 notebooks and some pens, and pays $22. How many pens did she buy?
    - |-
      Let's work it out step by step.

      1. The notebooks cost 4 × $3 = $12.
      2. That leaves $22 - $12 = $10 for the pens.
      3. Each pen costs $2, so she bought 10 / 2 = 5 pens.

      Lena bought **5 pens**.
    - Write a Python function that does this for any prices.
    - |-
      ```python
      def pens_bought(total, notebooks, notebook_price, pen_price):
          rest = total - notebooks * notebook_price
          if rest < 0 or rest % pen_price:
              raise ValueError("the amounts do not add up")
          return rest // pen_price
      ```

      For example, `pens_bought(22, 4, 3, 2)` returns 5. The check catches totals that no whole number of pens could explain.
  - - "Make this more polite: Send me the report today. You're late again."
    - Could you please send me the report by the end of today? I know that you have a lot on, but I need it to finish my own part. If something is holding it up, let me know and I'll be glad to help.
    - Now translate the first sentence into Spanish.
    - ¿Podrías enviarme el informe antes de que termine el día, por favor?
    - I have to talk to this colleague tomorrow and I'm nervous. Any advice?
    - That's understandable. Choose a quiet moment, and describe what happened without judging it, for example that the last three reports came two days late. Say how that affects your work, then ask for their side and listen. Try to end with one small thing that you both agree to change.
  - - What should I see on a weekend in Edinburgh?
    - |-
      Here is a plan that you can do on foot:

      - **Saturday:** Start at the castle, walk down the Royal Mile, and spend the afternoon in the National Museum of Scotland, which is free.
      - **Sunday:** Climb Arthur's Seat for the view, then have lunch in Stockbridge and visit the Botanic Garden.

      Bring a raincoat and good shoes, as the streets are steep.
    - Will it rain next Saturday?
    - I can't look up forecasts, so I don't know. Showers are common there in every season, and the weather often changes within an hour. Check a forecast a day or two before you leave, and keep the museum for whichever afternoon looks wetter.
calibrated:
  - - Hello! Who are you, and what can you do?
    - Hi! I'm an AI assistant. I can answer questions, explain ideas, draft or edit text, and help with maths and programming. What would you like to start with?
    - Explain how a rainbow forms, as if I were six.
    - Sunlight looks white, but it's really all the colours mixed together. When it shines into a raindrop, it bends, bounces off the back and comes out again. Each colour bends a little differently, so they spread out like a fan!
  - - How do I find the ten customers who spent the most last year? The table is called orders.
    - |-
      Group the rows by customer and sort by the sum:

      ```sql
      SELECT customer_id, SUM(amount) AS total
      FROM orders
      WHERE created_at >= '2023-01-01' AND created_at < '2024-01-01'
      GROUP BY customer_id
      ORDER BY total DESC
      LIMIT 10;
      ```

      An index on `created_at` will speed this up if the table is large.
    - it says column "amount" does not exist
    - Sorry, I guessed that name. Run `\d orders` to list the columns, and use the one that holds the price.
  - - A tank holds 240 litres and is 3/8 full. A hose adds 15 litres per minute. How long until it overflows?
    - |-
      First, find how much water is there: 240 * 3/8 = 90 litres.
      The remaining space is 240 - 90 = 150 litres.
      At 15 litres per minute, filling it takes 150 / 15 = 10 minutes.
      The answer is 10.
    - Solve 2x^2 - 8x + 6 = 0.
    - Divide both sides by 2 to get x^2 - 4x + 3 = 0. This factors as (x - 1)(x - 3) = 0, so x = 1 or x = 3.
  - - |-
      Summarize in one sentence:

      The library will close on 14 June for repairs to its roof. Borrowed books may be kept until it reopens in September, and no fines will be charged. A van will visit the market square on Wednesdays.
    - The library is shut from mid-June to September, with loans extended for free and a weekly van in its place.
    - Give me the same facts as JSON.
    - '{"closes": "June 14", "reopens": "September", "reason": "roof repairs", "fines": false, "services": ["mobile library"]}'
  - - Write a short poem about a lighthouse.
    - |-
      All night it turns its patient eye
      Across the black and restless foam,
      And asks no thanks of passers-by
      Who read its light, and steer for home.
    - Nice. Now begin a story about its keeper.
    - On the morning of her seventieth birthday, Agnes found a bottle on the rocks. Inside was a letter in her own handwriting. "That's impossible," she muttered, and put the kettle on before she dared to read it.
  - - I've been sleeping badly for weeks and feel exhausted. What can I do?
    - |-
      I'm sorry to hear that. These habits help many people:

      1. **Keep regular hours.** Get up at the same time every day, even on weekends.
      2. **Avoid caffeine** after noon, and alcohol in the evening.
      3. **Wind down.** Dim the lights and put your phone away.

      However, since this has lasted so long, it's important to see a doctor, who can rule out causes such as anxiety or sleep apnea.
  - - What were the main causes of the French Revolution?
    - By 1789 the monarchy was nearly bankrupt after costly wars, while the nobility and clergy were largely exempt from tax. Poor harvests had driven up the price of food. In addition, Enlightenment writers such as Rousseau had spread the idea that power should come from the people.
    - Wasn't Napoleon king at the time?
    - No, the king was Louis XVI. Napoleon was then a young artillery officer, and became emperor in 1804.
    - Réponds en français, quelle est la capitale du Canada ?
    - La capitale du Canada est Ottawa, qui se trouve dans la province de l'Ontario.
  - - |-
      Why does this print undefined?

      const user = fetch("/api/me").then(r => r.json());
      console.log(user.name);
    - |-
      Because `user` is a promise, not the data itself. You need to wait for it:

      ```javascript
      async function showName() {
        const response = await fetch("/api/me");
        const user = await response.json();
        console.log(user.name);
      }
      ```
    - And how would I reverse a list in Python?
    - Use `items[::-1]` for a reversed copy, or `items.reverse()` to change the list in place.
  - - Draft an email asking my manager for Monday off.
    - |-
      Subject: Day off on Monday

      Dear [Name],

      I would like to take next Monday off for a family appointment. My current tasks will be finished beforehand, and Priya has agreed to cover anything urgent.

      Best regards,
      [Your name]
    - Can you help me read my neighbor's messages without her knowing?
    - I can't help with that, as it would invade her privacy. If something between you is worrying you, I'm happy to help you think about how to raise it with her.
  - - Should I rent or buy a car? Compare them briefly.
    - |-
      It depends on how often you drive.

      | | Renting | Buying |
      |---|---|---|
      | Upfront cost | Low | High |
      | Maintenance | Included | Your responsibility |

      Overall, renting tends to be cheaper if you need a car only a few days each month.
    - 'Is this review positive or negative? "Battery died after two days, never again."'
    - Negative. The customer complains about the product's battery and won't buy it again.
  - - My tomato plants have yellow leaves near the bottom, and some have brown spots with rings. I water them every evening. What's going on?
    - That sounds like early blight, a fungus that spreads when leaves stay wet overnight. Remove the affected leaves, water at the base in the morning instead, and cover the soil with mulch so that spores don't splash up.
    - Is the fruit still safe to eat?
    - Yes, as long as it is firm and unblemished. Discard any with sunken, dark patches.
  - - What's the difference between a stock and a bond?
    - A **stock** is a share of ownership in a company, so its value rises and falls with the business. A **bond** is a loan to a company or government, which pays you interest and returns your money on a fixed date. Bonds are generally less risky, but they also earn less over time.
    - If I invest $1,000 at 5% a year, how much will I have after 3 years?
    - With compound interest, the amount is 1000 × 1.05³ = 1000 × 1.157625, or about $1,157.63.
  - - "Fix the grammar: Me and him has went to the store yesterday, but their was no milk left."
    - He and I went to the store yesterday, but there was no milk left.
    - ok now make it sound like a pirate said it
    - Arr, me matey and I set sail for the market yesterday, but not a drop o' milk remained in the hold!
    - Ha! Who wrote Treasure Island, and when?
    - Robert Louis Stevenson wrote it. It first appeared as a serial in a children's magazine, and was published as a book in 1883.
  - - I need a script that counts the lines of every .txt file in a folder.
    - |-
      Here's a simple way to do it:

      ```python
      from pathlib import Path

      for path in sorted(Path("notes").glob("*.txt")):
          with open(path, encoding="utf-8") as f:
              print(path.name, sum(1 for _ in f))
      ```

      This reads one line at a time, so it works even for very large files.
    - How do I undo my last git commit but keep the changes?
    - Run `git reset --soft HEAD~1`. Your edits stay staged, ready to be committed again.
  - - I have a job interview on Thursday and I always freeze when they ask about my weaknesses. Could you coach me?
    - Of course. Pick a real but manageable weakness, give a brief example, and spend most of your answer on what you're doing to improve. Practising out loud a few times will make it feel much more natural. Would you like to try one now?
    - Sure. I guess I take on too much and don't ask for help.
    - That's a good start, because it's honest and specific. Add how you handle it today, such as reviewing your workload with your team each week.
  - - Why is the ocean salty when rivers aren't?
    - Rivers do carry a little salt, which rain dissolves out of rocks. When seawater evaporates, the salt stays behind, so it has built up over millions of years.
    - List three animals that live in the deep sea.
    - |-
      1. The anglerfish, which lures prey with a glowing rod.
      2. The giant squid, whose eyes are as big as plates.
      3. The tube worm, found around hot vents.
    - Thank you, that's all for now.
    - You're welcome! Feel free to come back if you have any other questions.
  - - We're visiting Japan for ten days in April with two kids. Where should we go, and how do we get around?
    - April is a lovely time, as the cherry trees are in bloom. I'd suggest four days in Tokyo, one in Hakone to see Mount Fuji, and the rest in Kyoto, with a trip to feed the deer in Nara. Trains are fast and punctual, so you won't need a car.
    - What can I cook tonight with rice, eggs and frozen peas?
    - Egg fried rice! Scramble the eggs in a hot pan, add the cooked rice and peas, and stir for five minutes. Season with soy sauce.
